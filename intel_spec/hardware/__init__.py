"""What this machine has, and the defaults of each kind of device."""
