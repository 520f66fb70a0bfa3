"""Show a profile: as text, and as a trace for Perfetto."""
