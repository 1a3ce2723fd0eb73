import json
from dataclasses import replace

import numpy as np
import pytest

from tilewright.runtime.files import plain
from tilewright.runtime.files.validate import validate
from tilewright.runtime.program import program as vm

SIZE = ("mul", "n", ("max", 4, -1))
VIEW = vm.View("input", 0, SIZE, "int64", ("n", 2))
CALL = vm.Call(0, (VIEW, vm.View("weight", 0, 0, "bfloat16", ())), ("n",), 64, ("a node",))
BODY = (
    vm.Assign("m", SIZE),
    vm.ReadElement("k", VIEW, 1),
    vm.Reserve("arena", 0, SIZE, True, 0),
    vm.If("k", (vm.Copy(vm.View("register", "arena", 0, "bool", ()), VIEW, 8),), ()),
    vm.Draw(VIEW, 0, 0),
    vm.While("m", (CALL,)),
    vm.NextState("next", 0, ("n", 2), SIZE, 0),
    vm.KeepState(0, ("n", 2)),
    vm.MakeRoom(0, "n", SIZE, 0),
)
PROLOGUE = (vm.ReadDim("n", 0, 0), vm.Check("n", 0, ("n",)), vm.Output("y", 0, ("n",), 4, 0, 0))
INFO = vm.TensorInfo('x "é"\n', "int64", ("n", 2), written=True)
STATE = vm.StateInfo("past", "int64", ("n", 2), 0, "present", True, "room")
FUNCTION = vm.Function("main", "tw_main", (INFO,), (INFO,), PROLOGUE, BODY, (STATE,))
PROGRAM = vm.Program(
    (FUNCTION,),
    (vm.Kernel("fused_add", "k0", ("write", "read"), True),),
    (vm.WeightInfo("w", "bfloat16", (2**40,), "abc"),),
    (("size ", " is wrong"),),
    1,
)


def test_every_instruction_round_trips():
    assert {type(step) for step in vm.walk(PROLOGUE + BODY)} == set(vm.Instruction.__args__)
    loaded = plain.loads(vm.Program, plain.dumps(PROGRAM))
    assert loaded == PROGRAM
    validate(loaded)


def test_integers_of_numpy_are_written_as_integers():
    info = vm.WeightInfo("w", "bool", (np.int64(3),))
    assert json.loads(plain.dumps(info))["shape"] == [3]


def test_an_absent_field_takes_its_default():
    text = b'{"name": "w", "dtype": "bool", "shape": []}'
    assert plain.loads(vm.WeightInfo, text) == vm.WeightInfo("w", "bool", ())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"op":"While"', '"op":"Eval"', r"Function\.body: expected one of Assign.*not 'Eval'"),
        ('"max"', '"pow"', "not 'pow'"),
        ('"max",4,', '"max",', "two operands"),
        ('"storages":1', '"storages":true', "expected int, not True"),
        ('"storages":1', f'"storages":{2**63}', "64-bit"),
        ('"storages":1', '"extra":1', "no field 'extra'"),
        (',"storages":1', "", "missing.*storages"),
        ('"write"', '"erase"', "not 'erase'"),
        ('"nodes":["a node"]', '"nodes":"a node"', "expected list"),
    ],
)
def test_refuses_what_is_not_well_typed(old, new, message):
    with pytest.raises(ValueError, match=message):
        plain.loads(vm.Program, plain.dumps(PROGRAM).replace(old.encode(), new.encode()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernels": ()}, "kernel 0, of 0"),
        ({"weights": ()}, "weight 0, of 0"),
        ({"errors": ()}, "message 0, of 0"),
        ({"storages": 0}, "storage slot 0, of 0"),
        ({"functions": (replace(FUNCTION, inputs=(), states=()),)}, "input 0, of 0"),
        ({"functions": (replace(FUNCTION, outputs=()),)}, "output 0, of 0"),
        ({"weights": (vm.WeightInfo("w", "object", ()),)}, "'object' is not an element type"),
        ({"weights": (vm.WeightInfo("w", "bool", (-1,)),)}, "'w' has the shape"),
    ],
)
def test_refuses_what_refers_to_nothing(change, message):
    with pytest.raises(ValueError, match=message):
        validate(replace(PROGRAM, **change))
