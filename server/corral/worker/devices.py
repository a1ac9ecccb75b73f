"""`python -m corral.worker.devices [RPC_SERVER ...]` prints the devices as JSON, for the front."""

import sys

import msgspec

from corral.backends.llama.devices import add_rpc_servers, list_devices

if __name__ == "__main__":
    add_rpc_servers(sys.argv[1:])
    sys.stdout.buffer.write(msgspec.json.encode(list_devices()))
