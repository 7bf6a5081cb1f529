"""Note a step at so coarse a grain that it costs next to nothing, and yet it can be run again."""
