"""The library as a part of another project's build."""

import shutil
import subprocess
from pathlib import Path

import pytest

import narrowgauge

ROOT = Path(__file__).parents[2]
PROJECT = f"""cmake_minimum_required(VERSION 3.25)
project(consumer CXX)
add_subdirectory("{ROOT}" narrowgauge)
add_executable(consumer "{ROOT}/examples/linear.cpp")
target_link_libraries(consumer narrowgauge::narrowgauge)
"""


@pytest.fixture(scope="module")
def consumer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("consumer")
    (folder / "CMakeLists.txt").write_text(PROJECT)
    return folder


@pytest.mark.parametrize(
    ("build_type", "flags", "ours", "theirs"),
    [("", "", "-O3", ""), ("Debug", "", "", ""), ("", "-g -O1", "-O1", "-O1")],
)
def test_kernels_are_optimised_unless_the_consumer_chooses(
    consumer, build_type, flags, ours, theirs
):
    def run(*command):
        return subprocess.check_output(command, cwd=consumer, text=True)

    run(
        "cmake",
        "-GNinja",
        "-Bbuild",
        f"-DCMAKE_BUILD_TYPE={build_type}",
        f"-DCMAKE_CXX_FLAGS={flags}",
    )
    levels = {True: set(), False: set()}
    for line in run("ninja", "-Cbuild", "-t", "commands", "consumer").splitlines():
        if " -c " in line:
            level = " ".join(word for word in line.split() if word.startswith("-O"))
            levels["CMakeFiles/consumer.dir" in line].add(level)
    assert (levels[False], levels[True]) == ({ours}, {theirs})


def test_an_installed_package_can_be_moved_and_generates_tokens(tiny, tmp_path):
    def run(*command, **options):
        return subprocess.check_output(command, cwd=tmp_path, text=True, **options)

    run("cmake", "--install", ROOT / ".build", "--prefix", "staged")
    prefix = (tmp_path / "staged").rename(tmp_path / "installed")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run("cmake", "-GNinja", "-Sexamples", "-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix}")
    assert str(ROOT) not in run("ninja", "-Cbuild", "-t", "commands")
    run("ninja", "-Cbuild", "generate")

    printed = run("build/generate", tiny("llama"), input="1 5 9\n")
    expected = narrowgauge.load(tiny("llama"), scheme="w8a16").generate([1, 5, 9], max_tokens=32)
    assert expected
    assert [int(word) for word in printed.split()] == expected
