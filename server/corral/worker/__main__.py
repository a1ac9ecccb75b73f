"""Serve one model. The arguments are the socket's descriptor and a log level."""

import socket
import sys
import threading

from corral.logs import start_logging
from corral.worker.loop import Channel, serve

start_logging(sys.argv[2])
# Grammars compile by native recursion, a frame for each level. Untouched stack takes no memory.
threading.stack_size(512 * 2**20)
serve(Channel(socket.socket(fileno=int(sys.argv[1]))))
