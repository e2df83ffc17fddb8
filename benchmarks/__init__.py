"""Times the optimizer step against its peers. docs/benchmarks.md gives the method."""
