"""Stands for CANN's compiler. It builds the host function, with the paths and libraries given."""

import os
import re
import subprocess
import sys
from pathlib import Path

home, options = Path(os.environ["ASCEND_HOME_PATH"]), sys.argv[1:]
with open(home / "builds", "a") as builds:
    print(*options, file=builds)
source = Path(next(option for option in options if option.endswith(".cpp"))).read_text()
folders = [Path(option[2:]) for option in options if option.startswith("-I")]
for header in re.findall(r'#include ["<](.*)[">]', source):
    if not any((folder / header).exists() for folder in folders):
        sys.exit(f"{header} is on no path")

(declared,) = re.findall(r"void \w+_kernel\((.*)\) \{", source)
launch = re.search(r"\w+<<<(.*), nullptr, stream>>>\((.*)\);", source)
names = ["grid", "stream", *re.findall(r"(\w+)(?:,|$)", declared)]
values = [launch[1], "stream", *launch[2].split(", ")]
records = (f'record("{name}", number({x}));' for name, x in zip(names, values, strict=True))
host = source[source.index('extern "C" void call(') :]
host = host.replace(launch[0], f"record_start(); {' '.join(records)}")
kept = [option for option in options if re.match("-[ILl]|-std|-fPIC|--shared", option)]
command = ["g++", "-x", "c++", "-", *kept, f"-Wl,-z,defs,-rpath,{home}/lib64", *options[-2:]]
text = f"#include <runtime/rt_ffts.h>\n{host}"
sys.exit(subprocess.run(command, input=text, text=True).returncode)
