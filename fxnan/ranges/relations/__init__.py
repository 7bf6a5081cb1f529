"""What is known about a value beyond its range: how its elements relate to each other and to those of others."""
