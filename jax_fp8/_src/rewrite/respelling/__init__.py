"""Other spellings of a write to a cache, turned into those that keep it one."""
