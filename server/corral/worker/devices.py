"""`python -m corral.worker.devices` prints the devices as JSON, for one who has no worker."""

import sys

import msgspec

from corral.worker.host import devices

if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(devices()))
