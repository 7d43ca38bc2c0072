"""Building blocks for compiled loops: decorators, array types, a hash index and queues."""
