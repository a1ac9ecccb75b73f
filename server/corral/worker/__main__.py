"""Serve one model. The arguments are the socket's descriptor and a log level."""

import logging
import socket
import sys

from corral.worker.loop import Channel, serve

logging.basicConfig(format="%(message)s", level=sys.argv[2])
serve(Channel(socket.socket(fileno=int(sys.argv[1]))))
