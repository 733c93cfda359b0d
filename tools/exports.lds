{ global: flaxlap_*; local: *; };
