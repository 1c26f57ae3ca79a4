"""The products of NVFP4 experts: linear's main loop, with other schedules and other ends."""
