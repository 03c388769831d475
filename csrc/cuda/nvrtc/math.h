// The math functions are built into NVRTC.
