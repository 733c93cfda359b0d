"""Tells which of JAX's primitives do nothing but evaluate one jaxpr on their operands."""

import enum

from flaxlap._src import errors, programs, versions


class Kind(enum.Enum):
    PLAIN = enum.auto()  # The call is its body in every respect, as `jit` is.
    CHECKPOINT = enum.auto()  # Reverse mode computes the body again, to save memory.
    CUSTOM_JVP = enum.auto()  # The derivatives come from a rule, and may differ from those of the body.
    CUSTOM_VJP = enum.auto()


# These calls have the derivatives of their bodies.
TRANSPARENT = (Kind.PLAIN, Kind.CHECKPOINT)

KINDS = {
    "call": Kind.PLAIN,
    "closed_call": Kind.PLAIN,
    "composite": Kind.PLAIN,
    "core_call": Kind.PLAIN,
    "eval_jaxpr": Kind.PLAIN,
    "jit": Kind.PLAIN,
    "program_order": Kind.PLAIN,
    "xla_metadata_call": Kind.PLAIN,
    "remat2": Kind.CHECKPOINT,
    "custom_jvp_call": Kind.CUSTOM_JVP,
    "custom_vjp_call": Kind.CUSTOM_VJP,
}


def kind_of(eqn: versions.Equation) -> Kind | None:
    """Returns None for an equation that is no call. A user's primitive is none, whatever its name."""
    kind = KINDS.get(versions.name_of(eqn))
    return kind if kind and programs.is_jax_primitive(eqn.primitive) else None


def body_of(eqn: versions.Equation) -> versions.Jaxpr:
    return versions.sub_jaxprs(eqn)[0]


def has_own_derivative(eqn: versions.Equation) -> bool:
    """Tells whether the equation has a custom derivative rule that may do anything, as JAX's own do not."""
    kind = kind_of(eqn)
    if kind is Kind.CUSTOM_JVP:
        _, file = versions.definition_site(body_of(eqn))
        return errors.package_of(file) != "jax"
    return kind is Kind.CUSTOM_VJP
