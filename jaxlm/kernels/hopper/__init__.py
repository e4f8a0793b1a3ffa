"""The Mosaic GPU kernels behind `attention_hopper.py`. Read `schedule.py` and `pipeline.py` first."""
