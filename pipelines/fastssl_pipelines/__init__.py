"""From files to views: sources, stores, loaders and the plan of random draws."""
