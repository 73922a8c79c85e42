"""`replaydb serve` as a process that tests start, kill and start again."""

import json
import signal
import subprocess
import time

import replaydb


class Server:
    def __init__(self, cli):
        self.cli, self.process, self.clients = cli, None, []
        self.address = f"unix:{cli.folder / 's'}"

    def start(self, *arguments, listen=None):
        line = self.cli.line("serve", "--listen", listen or self.address, "--json", *arguments)
        self.process = subprocess.Popen(line, stdout=subprocess.PIPE, text=True)
        self.address = json.loads(self.process.stdout.readline())["address"]
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.communicate(timeout=60)
        return self.process.returncode

    def crash(self, *arguments):
        self.stop(signal.SIGKILL)
        self.start(*arguments)

    def connect(self, **options):
        self.clients.append(replaydb.connect(self.address, **options))
        return self.clients[-1]

    def resident_bytes(self):
        with open(f"/proc/{self.process.pid}/status") as lines:
            return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))

    def close(self):
        try:
            for client in self.clients:
                client.close()
        finally:
            if self.process and self.process.poll() is None:
                self.stop(signal.SIGKILL)


def eventually(holds):
    deadline = time.monotonic() + 90
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)
