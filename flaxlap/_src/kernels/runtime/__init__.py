"""What all kernel ops share: binding, loading, sharding and checking."""
