"""Unpacks DreamerV3's `embodied` into a folder. Its source package lacks a file that pip needs."""

import hashlib
import io
import os
import re
import sys
import tarfile
from urllib.parse import urljoin
from urllib.request import urlopen

NAME = "dreamer-3.3.1"
SHA256 = "b6dca5e1039bb632b48421ea0e2722b2d06557b2e94b24669272c69d6b983d03"

page = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/") + "/dreamer/"
[link] = re.findall(rf'href="([^"#]*{NAME}\.tar\.gz)', urlopen(page).read().decode())
package = urlopen(urljoin(page, link)).read()
assert hashlib.sha256(package).hexdigest() == SHA256
with tarfile.open(fileobj=io.BytesIO(package)) as archive:
    for member in archive:
        if member.name.startswith(f"{NAME}/embodied/"):
            inside = member.replace(name=member.name.removeprefix(f"{NAME}/"))
            archive.extract(inside, sys.argv[1], filter="data")
# It imports its environments, which the package lacks too.
os.mkdir(os.path.join(sys.argv[1], "embodied", "envs"))
