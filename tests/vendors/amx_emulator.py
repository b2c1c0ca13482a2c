"""The tile instructions themselves, on the Sapphire Rapids of Bochs. `make test-amx` runs this."""

import itertools
import pty
import re
import subprocess
from pathlib import Path

from intel_spec.kernels.arithmetic import INSTRUCTION_SETS
from intel_spec.kernels.weight_types import WeightType

DEBIAN, BUILD = Path("build/trixie").resolve(), Path("build/amx").resolve()
MACHINE = """
cpu: model=sapphire_rapids, reset_on_triple_fault=0
memory: guest=128, host=128, block_size=8192  # it loads a program right only within one block
romimage: file=/usr/share/bochs/BIOS-bochs-latest
vgaromimage: file=/usr/share/vgabios/vgabios.bin
optramimage1: file=/tmp/program, address=0x100000
floppya: 1_44=/tmp/floppy, status=inserted
boot: floppy
port_e9_hack: enabled=1
display_library: term
sound: driver=dummy
log: /tmp/bochs.log
panic: action=fatal
"""


def test_each_instruction_set_of_a_xeon_gives_the_bits_of_avx2():
    for name, part in ("floppy", "--only-section=.boot"), ("program", "--remove-section=.boot"):
        copy = "objcopy", "-O", "binary", "--set-section-flags=.bss=alloc,load,contents", part
        subprocess.run([*copy, BUILD / "compare", DEBIAN / "tmp" / name], check=True)
    (DEBIAN / "tmp/machine").write_text(MACHINE)
    isolated = "unshare", "--map-root-user", "--net", f"--root={DEBIAN}"
    printed = subprocess.run(
        [*isolated, "/bin/bochs-bin", "-q", "-f", "/tmp/machine"],
        stdin=pty.openpty()[1],
        env={"TERM": "vt100"},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=600,
    ).stdout
    found = set(re.findall(r"product (\w+) (\w+) (\w+)", printed))
    names = set(INSTRUCTION_SETS) - {"avx2"}, (each.name for each in WeightType)
    assert found == set(itertools.product(*names, ["equal"]))
    assert "The check at load passes." in printed
