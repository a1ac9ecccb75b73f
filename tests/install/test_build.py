"""The build that each kind of machine gets."""

import shlex

import pytest

from corral.install import build, gpus
from corral.pool import unused_gpu
from corral.protocol import Device
from tests.stand_ins import CUDA_13, RTX_4090, stand_in

ROCMINFO = """\
Agent 1
  Name:                    AMD Ryzen 9 7950X 16-Core Processor
  Uuid:                    CPU-XX
  Marketing Name:          AMD Ryzen 9 7950X 16-Core Processor
Agent 2
  Name:                    gfx1100                            
  Uuid:                    GPU-0123456789abcdef
  Marketing Name:          Radeon RX 7900 XTX                 
  ISA Info:
      Name:                    amdgcn-amd-amdhsa--gfx1100
"""  # noqa: W291
VULKAN = {"glslc": "", "c++": "null.o: vulkan.h"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It installs the named programs, each with its output, on a Linux that has nothing else."""
    monkeypatch.setenv("PATH", str(tmp_path))
    for variable in ("CUDACXX", "VULKAN_SDK"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(gpus, "_TOOL_FOLDERS", ())
    monkeypatch.setattr(gpus, "_RENDER_NODES", tmp_path)
    monkeypatch.setattr(gpus, "_DRM", tmp_path / "drm")
    monkeypatch.setattr("platform.system", lambda: "Linux")

    def install(programs, cmake_args=""):
        for name, output in programs.items():
            stand_in(tmp_path, name, output)
        return build.choose_build(gpus.find_gpus(), cmake_args)

    return install


@pytest.mark.parametrize(
    ("cards", "toolkit", "architectures"),
    [
        (f"{RTX_4090}\n{RTX_4090}", CUDA_13, "89-real"),
        (f"{RTX_4090}\nNVIDIA A100, 80GB, 8.0", CUDA_13, "80-real;89-real"),
        ("NVIDIA GeForce RTX 5090, 12.0", "compute_86\ncompute_90\ncompute_100", "90-virtual"),
    ],
)
def test_cuda_is_compiled_for_the_cards_that_are_there(machine, cards, toolkit, architectures):
    chosen = machine({"nvidia-smi": cards, "nvcc": toolkit} | VULKAN)
    options = shlex.split(build.cmake_arguments(chosen, "-DMINE=1"))
    assert (chosen.backend, options[:2]) == ("CUDA", ["-DGGML_RPC=ON", "-DGGML_CUDA=ON"])
    assert options[-2:] == [f"-DCMAKE_CUDA_ARCHITECTURES={architectures}", "-DMINE=1"]


@pytest.mark.parametrize(
    ("programs", "cmake_args", "backend"),
    [
        ({"nvcc": CUDA_13} | VULKAN, "", "the CPU"),
        ({"nvidia-smi": RTX_4090}, "", "the CPU"),
        ({"nvidia-smi": RTX_4090, "glslc": ""}, "", "the CPU"),
        ({"nvidia-smi": RTX_4090} | VULKAN, "", "Vulkan"),
        ({"nvidia-smi": "NVIDIA GeForce GTX 1080, 6.1", "nvcc": CUDA_13} | VULKAN, "", "Vulkan"),
        ({"nvidia-smi": RTX_4090, "nvcc": CUDA_13}, "-DGGML_CUDA=OFF", "the CPU"),
        ({"nvidia-smi": RTX_4090, "nvcc": CUDA_13} | VULKAN, "-D GGML_CUDA:BOOL=0", "Vulkan"),
        ({"nvidia-smi": RTX_4090, "nvcc": CUDA_13}, "-DGGML_VULKAN=on", "Vulkan"),
        ({"nvidia-smi": RTX_4090, "nvcc": CUDA_13}, "-DGGML_CUDA_NCCL=OFF", "CUDA"),
        ({"nvidia-smi": RTX_4090, "nvcc": {"--list-gpu-arch": CUDA_13}}, "", "the CPU"),
    ],
)
def test_a_back_end_needs_a_gpu_and_its_tools_or_the_users_word(
    machine, programs, cmake_args, backend
):
    assert machine(programs, cmake_args).backend == backend


def test_rocm_is_compiled_for_the_gpus_that_it_lists_if_it_is_whole_and_recent(machine, tmp_path):
    def with_rocm(version):
        answers = {"--version": version, "--rocmpath": str(tmp_path), "--hipclangpath": "/llvm"}
        return machine({"rocminfo": ROCMINFO, "hipconfig": answers}).options

    assert with_rocm("7.0.1") == ()
    (tmp_path / "include/hipblas").mkdir(parents=True)
    assert with_rocm("5.7.31921-0") == ()
    options = ("-DGGML_HIP=ON", "-DCMAKE_HIP_COMPILER=/llvm/clang", "-DGPU_TARGETS=gfx1100")
    assert with_rocm("6.10.41134-1") == options
    assert [gpu.name for gpu in gpus.find_gpus()] == ["Radeon RX 7900 XTX"]


def test_a_driver_that_fails_reports_no_gpu(machine, tmp_path):
    stand_in(tmp_path, "nvidia-smi", "Failed to initialize NVML, 5.3", status=18)
    assert gpus.find_gpus() == []


def test_cards_count_and_integrated_graphics_do_not(machine, tmp_path):
    devices = {
        "0000:00:02.0": {"vendor": "0x8086"},
        "0000:03:00.0": {"vendor": "0x8086"},
        "0000:05:00.0": {"vendor": "0x1002", "mem_info_vram_total": str(2**29)},
        "0000:07:00.0": {"vendor": "0x1002", "mem_info_vram_total": str(2**34)},
    }
    for number, (address, files) in enumerate(devices.items(), 128):
        (tmp_path / address).mkdir()
        for name, text in files.items():
            (tmp_path / address / name).write_text(f"{text}\n")
        (tmp_path / f"renderD{number}").touch()
        (node := tmp_path / "drm" / f"renderD{number}").mkdir(parents=True)
        (node / "device").symlink_to(tmp_path / address)
    names = [gpu.name for gpu in gpus.find_gpus()]
    assert names == ["AMD GPU at 0000:07:00.0", "Intel GPU at 0000:03:00.0"]


def test_a_mac_gets_metal(machine, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    assert machine({}) == build.Build("Metal")


def test_the_advice_for_an_unused_gpu_fits_its_cause(machine, monkeypatch, tmp_path):
    def advice(programs, backends, kind="cpu"):
        machine(programs)
        monkeypatch.setattr(unused_gpu, "built_backends", lambda: backends)
        return unused_gpu.unused_gpu_advice(gpus.find_gpus(), [Device("", "", "", kind, 0, 0)])

    assert "cpu" in unused_gpu.built_backends()
    monkeypatch.setattr("sys.prefix", str(tmp_path / ".venv"))
    assert advice({}, {"cpu"}) is None
    assert "Install a full CUDA toolkit" in advice({"nvidia-smi": RTX_4090}, {"cpu"})
    assert "--force-reinstall llama-cpp-python==" in advice({"nvcc": CUDA_13}, {"cpu"})
    stand_in(tmp_path / "scripts", "setup")
    assert advice({}, {"cpu"}).endswith(f"for it. Run: CMAKE_ARGS= {tmp_path}/scripts/setup")
    assert "Update its driver" in advice({}, {"cpu", "cuda"})
    assert advice({}, {"cpu", "cuda"}, "gpu") is None
