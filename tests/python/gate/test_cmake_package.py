"""The installed CMake package, used by a project outside the checkout."""

import shutil
import subprocess

import pytest
from command import EXAMPLES, LASTBIT, ROOT

pytestmark = pytest.mark.skipif(
    not (LASTBIT.parent / "cmake_install.cmake").exists(), reason="the command is not in a build"
)


def call(*words):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    done = call(
        "cmake", "--install", LASTBIT.parent, "--component=command", "--prefix", folder / "a"
    )
    assert done.returncode == 0, done.stderr
    return (folder / "a").rename(folder / "moved here")


def configure(folder, prefix):
    return call("cmake", "-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}")


def test_the_example_kernel_is_verified_by_ctest_and_fails_once_it_is_wrong(tmp_path, prefix):
    project = shutil.copytree(ROOT / "kernels" / "example", tmp_path / "my kernel")
    (project / "known.toml").write_text("version = 1\n[[failure]]\ncase = 'cudnn*'\nreason = 'old'")
    with (project / "CMakeLists.txt").open("a") as lists:
        lists.write(
            "lastbit_add_test(NAME few KERNEL example SHARDS 2 ARGS --heads 2 --only pages-16)\n"
            f'lastbit_add_test(NAME files CASES "{EXAMPLES}" TIER bound '
            "KNOWN_FAILURES known.toml)\n"
        )
    done = configure(project, prefix)
    assert done.returncode == 0, done.stderr

    def ctest(pattern):
        assert call("cmake", "--build", project / "build").returncode == 0
        return call("ctest", "--test-dir", project / "build", "--output-on-failure", "-R", pattern)

    assert "0 tests failed out of 2" in ctest("few").stdout
    assert (project / "build" / "lastbit" / "few.2" / "report.html").exists()
    assert "UNEXPECTED PASS cudnn-causal [bound" in ctest("files").stdout

    source = project / "example_kernel.c"
    source.write_text(source.read_text().replace("expf(", "exp2f("))
    assert ctest("few").returncode != 0
    assert list((project / "build" / "lastbit").glob("few.*/*.safetensors"))


@pytest.mark.parametrize(
    ("words", "message"),
    [("NAME a KERNAL b", "unknown arguments"), ("NAME a", "a KERNEL or CASES")],
)
def test_a_wrong_call_stops_the_configuration(tmp_path, prefix, words, message):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(p NONE)\nfind_package(lastbit REQUIRED)\n"
        f"lastbit_add_test({words})\n"
    )
    done = configure(tmp_path, prefix)
    assert done.returncode != 0
    assert message in done.stderr
