"""`python -m corral.worker.devices` prints the devices as JSON, for the front."""

import sys

import msgspec

from corral.backends.llama.devices import list_devices

if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(list_devices()))
