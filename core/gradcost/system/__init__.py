"""What every part needs of the operating system: limits, processes, and safe output."""
