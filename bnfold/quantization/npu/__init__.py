"""What a model needs for a target that compiles it for fixed shapes, and quantizes every tensor."""
