"""Serve one model. The arguments are the socket's descriptor and a log level."""

import socket
import sys

from corral.logs import start_logging
from corral.worker.loop import Channel, serve

start_logging(sys.argv[2])
serve(Channel(socket.socket(fileno=int(sys.argv[1]))))
