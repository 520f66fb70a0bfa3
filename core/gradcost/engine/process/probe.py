"""Print this machine's GPUs as JSON, for a supervisor that does not import torch."""

import json

import torch

if __name__ == "__main__":
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    found = [{"name": gpu.name, "memory_bytes": gpu.total_memory} for gpu in gpus]
    print(f"\n{json.dumps(found)}")
