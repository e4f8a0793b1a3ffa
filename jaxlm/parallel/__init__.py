"""Running on many devices: start-up, the mesh and sharding, device properties, and compiling."""
