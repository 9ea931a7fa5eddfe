"""NumPy, PyTorch and CuPy read and write memdom's memory, and memdom theirs, through DLPack.

Usage: python3 dlpack.py PATH_TO_CDYLIB, where the library is built from dlpack.rs.
PyTorch and CuPy are used where they have a GPU. The exit status is 1 if any case fails.
"""

import ctypes as c
import gc
import importlib
import sys
import time
import traceback
from types import SimpleNamespace

import numpy

if len(sys.argv) != 2:
    sys.exit(__doc__)
memdom = c.CDLL(sys.argv[1])


def declare(library, name, result, *arguments):
    function = getattr(library, name)
    function.restype, function.argtypes = result, arguments
    return function


create = declare(memdom, "tensor_create", c.c_void_p, c.c_char_p, c.c_void_p, c.c_size_t, c.c_size_t)
export = declare(memdom, "tensor_export", c.c_void_p, c.c_void_p, c.c_bool)
take = declare(memdom, "tensor_import", c.c_void_p, c.c_void_p, c.c_bool)
read = declare(memdom, "tensor_read", c.c_bool, c.c_void_p, c.c_void_p, c.c_size_t)
fill = declare(memdom, "tensor_fill", c.c_bool, c.c_void_p, c.c_float)
drop = declare(memdom, "tensor_drop", None, c.c_void_p)
in_use = declare(memdom, "domain_in_use", c.c_ssize_t, c.c_char_p)

api = c.pythonapi
new_capsule = declare(api, "PyCapsule_New", c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
capsule_name = declare(api, "PyCapsule_GetName", c.c_char_p, c.py_object)
capsule_pointer = declare(api, "PyCapsule_GetPointer", c.c_void_p, c.py_object, c.c_char_p)
rename_capsule = declare(api, "PyCapsule_SetName", c.c_int, c.py_object, c.c_char_p)

# By whether the tensor is versioned. A capsule keeps the address of its name.
NAMES = {False: b"dltensor", True: b"dltensor_versioned"}
USED_NAMES = {False: b"used_dltensor", True: b"used_dltensor_versioned"}
DEVICES = {"host": (1, 0), "cuda:0": (2, 0), "cuda-pinned:0": (3, 0), "cuda-managed:0": (13, 0)}
DELETER = c.CFUNCTYPE(None, c.c_void_p)
MATRIX = numpy.arange(300 * 200, dtype=numpy.float32).reshape(300, 200)


class Watched:
    """A managed tensor, whose deleter is counted."""

    alive = []

    def __init__(self, managed, versioned):
        assert managed, "no tensor"
        data, deleter = (32, 16) if versioned else (0, 56)
        self.address = c.c_void_p.from_address(managed + data).value
        slot = c.c_void_p.from_address(managed + deleter)
        self.calls, self.real, self.counting = 0, DELETER(slot.value), DELETER(self.delete)
        slot.value = c.cast(self.counting, c.c_void_p).value
        Watched.alive.append(self)

    def delete(self, managed):
        self.real(managed)
        self.calls += 1

    def expect_deleted_once(self):
        gc.collect()
        wait_until(lambda: self.calls > 0)
        assert self.calls == 1, f"the deleter ran {self.calls} times"


def wait_until(condition):
    """Memory goes back when the work on it has ended, which another thread sees."""
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline, "the memory was not released"
        time.sleep(0.001)


class Ours:
    """One of memdom's tensors, for one call of `from_dlpack`."""

    def __init__(self, domain, legacy):
        self.domain, self.legacy = domain, legacy

    def __dlpack_device__(self):
        return DEVICES[self.domain]

    def __dlpack__(self, stream=None, max_version=None, dl_device=None, copy=None):
        versioned = not self.legacy and max_version is not None and max_version[0] >= 1
        tensor = create(self.domain.encode(), MATRIX.ctypes.data, *MATRIX.shape)
        assert tensor, "no tensor"
        managed = export(tensor, versioned)
        self.watched = Watched(managed, versioned)
        return new_capsule(managed, NAMES[versioned], None)


def import_from(array, legacy):
    stream = {"stream": 1} if array.__dlpack_device__()[0] in (2, 13) else {}
    try:
        capsule = array.__dlpack__(**stream, **({} if legacy else {"max_version": (1, 0)}))
    except TypeError:  # The producer is older than versioned tensors.
        capsule = array.__dlpack__(**stream)
    versioned = capsule_name(capsule) == NAMES[True]
    managed = capsule_pointer(capsule, NAMES[versioned])
    rename_capsule(capsule, USED_NAMES[versioned])
    watched = Watched(managed, versioned)
    return take(managed, versioned), watched


def contents(tensor):
    out = numpy.empty_like(MATRIX)
    assert tensor and read(tensor, out.ctypes.data, out.nbytes)
    return out


def they_use_ours(library, domain, legacy):
    before, ours = in_use(domain.encode()), Ours(domain, legacy)
    array = library.from_dlpack(ours)
    assert library.address(array) == ours.watched.address, "it was copied"
    assert library.to_numpy(array).dtype == numpy.float32
    assert numpy.array_equal(library.to_numpy(array), MATRIX)

    # NumPy will not write a legacy tensor.
    writable = not isinstance(array, numpy.ndarray) or array.flags.writeable
    if writable:
        array *= 2
        tensor, theirs = import_from(array, legacy)
        assert theirs.address == ours.watched.address
        assert numpy.array_equal(contents(tensor), MATRIX * 2)
        drop(tensor)
        theirs.expect_deleted_once()
    assert ours.watched.calls == 0, "the deleter ran early"
    del array
    ours.watched.expect_deleted_once()
    wait_until(lambda: in_use(domain.encode()) == before)
    return "" if writable else " (read only)"


def we_use_theirs(library, legacy):
    array = library.from_numpy(MATRIX)
    array += 1
    tensor, watched = import_from(array.T, legacy)
    assert numpy.array_equal(contents(tensor), MATRIX + 1)
    assert fill(tensor, 7.5)
    assert (library.to_numpy(array) == 7.5).all(), "it was copied"
    del array
    gc.collect()
    assert watched.calls == 0 and (contents(tensor) == 7.5).all()
    drop(tensor)
    watched.expect_deleted_once()


def gaps_are_refused(library):
    tensor, watched = import_from(library.from_numpy(MATRIX)[:, ::2], False)
    assert not tensor
    watched.expect_deleted_once()


def with_numpy(np):
    return SimpleNamespace(
        domains=["host", "cuda-pinned:0"],
        from_dlpack=np.from_dlpack,
        from_numpy=np.copy,
        to_numpy=np.copy,
        address=lambda array: array.ctypes.data,
    )


def with_torch(torch):
    if not torch.cuda.is_available():
        raise RuntimeError("it has no GPU")
    return SimpleNamespace(
        domains=["host", "cuda:0"],
        from_dlpack=torch.from_dlpack,
        from_numpy=lambda array: torch.tensor(array, device="cuda:0"),
        to_numpy=lambda array: array.cpu().numpy().copy(),
        address=lambda array: array.data_ptr(),
    )


def with_cupy(cupy):
    cupy.cuda.runtime.getDeviceCount()
    return SimpleNamespace(
        domains=["cuda:0", "cuda-managed:0"],
        from_dlpack=cupy.from_dlpack,
        from_numpy=cupy.array,
        to_numpy=cupy.asnumpy,
        address=lambda array: array.data.ptr,
    )


def passes(name, case, *arguments):
    try:
        print(f"ok       {name}{case(*arguments) or ''}", flush=True)
        return True
    except Exception:
        print(f"FAILED   {name}\n{traceback.format_exc()}", flush=True)
        return False


def run_cases(name, library):
    domains = [domain for domain in library.domains if in_use(domain.encode()) >= 0]
    for domain in sorted(set(library.domains) - set(domains)):
        print(f"skipped  {name} uses our {domain}: the domain does not open")
    for legacy, form in [(False, "newest"), (True, "legacy")]:
        for domain in domains:
            yield passes(f"{name} uses our {domain}, {form}", they_use_ours, library, domain, legacy)
        yield passes(f"we use {name}'s memory, {form}", we_use_theirs, library, legacy)
    yield passes(f"{name}'s tensor with gaps is refused", gaps_are_refused, library)


def main():
    results = list(run_cases(f"numpy {numpy.__version__}", with_numpy(numpy)))
    for name, adapt in [("torch", with_torch), ("cupy", with_cupy)]:
        try:
            module = importlib.import_module(name)
            library = adapt(module)
        except Exception as reason:
            print(f"skipped  {name}: {reason}")
            continue
        results += run_cases(f"{name} {module.__version__}", library)
    if any(watched.calls != 1 for watched in Watched.alive):
        results.append(False)
        print("FAILED   a deleter did not run exactly once")
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


sys.exit(main())
