"""Exports a Hugging Face folder to OpenVINO, with int8 weights. It runs in its own environment."""

import sys

from optimum.intel import OVModelForCausalLM, OVWeightQuantizationConfig

if __name__ == "__main__":
    source, destination = sys.argv[1:]
    int8 = OVWeightQuantizationConfig(bits=8, sym=True)
    model = OVModelForCausalLM.from_pretrained(
        source, export=True, compile=False, quantization_config=int8
    )
    model.save_pretrained(destination)
