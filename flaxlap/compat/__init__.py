"""Stand-ins for other libraries, so that existing programs switch to flaxlap with one line."""
