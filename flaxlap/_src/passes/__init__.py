"""From a jaxpr to a plan: normalise, recognise, plan. No pass knows which derivatives are carried."""
