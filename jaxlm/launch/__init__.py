"""`jaxlm launch`: the supervisor that restarts workers, and the targets on which it starts them."""
