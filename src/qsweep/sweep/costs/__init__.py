"""The cost model: the time, memory and disk space that a study is expected to need."""
