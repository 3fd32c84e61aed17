"""All that reads or replays a trace, or humours the compiler. It knows nothing about decisions."""
