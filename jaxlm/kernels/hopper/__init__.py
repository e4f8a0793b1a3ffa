"""The Mosaic GPU kernels behind `hopper_attention`. Read `schedule.py` and `pipeline.py` first."""
