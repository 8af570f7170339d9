"""The `moekit` process, stopped by a signal. It imports little, so that it starts quickly."""

import os
import signal
import sys

from moekit.__main__ import main
from moekit.checkpoints import writer


def before_the_config_is_written(number, arguments, errors):
    os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
    writer._write_json = lambda *_: signal.raise_signal(number)
    sys.argv[1:] = map(str, arguments)
    main()
