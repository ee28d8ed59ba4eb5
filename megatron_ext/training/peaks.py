"""What GPUs can do at most, from their makers' data sheets: dense bf16, in TFLOP/s."""

# The first that is part of the device's name counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756.0,
    "H100 NVL": 835.5,
    "H200 NVL": 835.5,
    "H800 PCIe": 756.0,
    **dict.fromkeys(["H100", "H200", "H800"], 989.4),
    **dict.fromkeys(["A100", "A800"], 312.0),
    "GB200": 2500.0,
    "B200": 2250.0,
    "L40S": 362.0,
}


def peak_tflops(device_name: str) -> float | None:
    return next((peak for name, peak in PEAK_TFLOPS.items() if name in device_name), None)
