"""Calibrated rounding on GPT-2 and SmolLM2: KL from f32, and calibration's time and memory."""
