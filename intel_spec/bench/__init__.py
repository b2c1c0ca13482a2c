"""The measuring behind `intel-spec bench`."""
