"""What a function does with its arrays: where FP8 flows, and what each dot multiplies."""
