"""Device-side pieces that ops share. Importing these modules imports the DSL."""
