"""Hands the call to cuDNN, for the wide layers on which it is near the hardware's limit."""
