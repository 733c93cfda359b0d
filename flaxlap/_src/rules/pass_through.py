"""Operations that stand for something simpler: tags, and the kernels of an inner transform."""

from typing import Any

from flaxlap._src.algebra.jet import JetArray, is_jet
from flaxlap._src.interpret import interpreter, registry
from flaxlap._src.interpret.registry import FALLBACK, Call, rule_for
from flaxlap._src.kernels.runtime.op import kernel_p


@rule_for(FALLBACK)
def kfac_tag(call: Call) -> Any:
    """A tag of kfac-jax, whichever copy of it is in use, returns some of its operands."""
    name = call.primitive.name
    if name not in ("layer_tag", "loss_tag") or "kfac_jax" not in type(call.primitive).__module__:
        return NotImplemented
    meta, out = call.params["meta"], call.primal()
    if name == "layer_tag":
        places = meta.outputs_index
    else:
        places = [meta.argument_names.index(argument) for argument in meta.parameter_dependants]
    tagged = out if call.primitive.multiple_results else [out]
    sources = [call.args[i] for i in places]
    results = [JetArray(y, x.derivatives) if is_jet(x) else y for y, x in zip(tagged, sources, strict=True)]
    return results if call.primitive.multiple_results else results[0]


def kernel_reference(call: Call) -> Any:
    return interpreter.apply(call.params["site"].reference, call.context, *call.args)


registry.set_rule(kernel_p, kernel_reference)
