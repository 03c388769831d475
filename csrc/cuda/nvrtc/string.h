// memcpy is built into NVRTC.
