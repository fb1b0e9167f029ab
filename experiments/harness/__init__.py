"""What the commands share: model specs, devices, timers, memory meters and result files."""
