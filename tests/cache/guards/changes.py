"""Kinds of change between two calls. A row is a module's source, a factor that the function computes, and the change.

The function is `lambda x: x * (factor)`. `library(name, source)` makes another module, and `later` undoes a change to
the process's own state.
"""

PRELUDE = """
import abc, argparse, array, collections, configparser, contextlib, contextvars, copy, ctypes, dataclasses, datetime
import decimal, enum, fractions, functools, io, json, math, operator, os, pathlib, queue, re, sys, threading, time
import types, typing, weakref
import attrs, numpy, torch, shardlang as sl
from torch import nn
from types import SimpleNamespace as NS

class Box:
    def __init__(self, **settings):
        vars(self).update(settings)
"""


def members(*lines, bases=""):
    """The source of a class `C` with these members, and of an instance `c` whose `k` is 2."""
    return "\n".join([f"class C({bases}):", *(f"    {line}" for line in lines), "c = C(); c.k = 2"])


def special(method, factor, body="self.k"):
    return members(f"def {method}(self, *args): return {body}"), factor, "c.k = 3"


def net(*lines):
    """The source of a module `m` whose `forward` has these lines."""
    return "\n".join(
        [
            "class Net(nn.Module):",
            "    def __init__(self):",
            "        super().__init__()",
            "        self.fc, self.heads, self.k = nn.Linear(2, 2), nn.ModuleDict(), 2",
            "    def forward(self, x):",
            *(f"        {line}" for line in lines),
            "m = Net()",
        ]
    )


LINEAR = "m = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(0.5), nn.Linear(2, 2))"
GETTER = "@functools.lru_cache(maxsize={})\ndef settings(): return Box(k=START)\nSTART = 2"
FORWARD = members("def get(self): return 2")

VARIABLES = {
    "a global": ("K = 2", "K", "K = 3"),
    "a global's type": ("K = 1", "2 if K is True else 3", "K = True"),
    "the sign of a zero": ("K = 0.0", "math.copysign(1, K)", "K = -0.0"),
    "a global of a helper": ("K = 2\ndef f(): return K", "f()", "K = 3"),
    "a global in a comprehension": ("K = 2", "sum(K for _ in range(2))", "K = 3"),
    "a global that comes to hide a builtin": ("", "abs(-2)", "abs = lambda k: k"),
    "a global read through globals()": ("k_1 = 2", "globals()[f'k_{1}']", "k_1 = 3"),
    "a global read by eval": ("K = 2", "eval('K')", "K = 3"),
    "a global that was undefined": ("def f():\n    try: return K\n    except NameError: return 2", "f()", "K = 3"),
    "a cell": (
        "def make(k):\n    def put(new):\n        nonlocal k; k = new\n    return lambda: k, put\nget, put = make(2)",
        "get()",
        "put(3)",
    ),
    "an object in a cell": ("b = Box(k=2)\nf = (lambda b: lambda: b.k)(b)", "f()", "b.k = 3"),
    "a global of a library": ("lib = library('lib', 'K = 2\\ndef f(): return K')", "lib.f()", "lib.K = 3"),
    "an attribute of a library": ("lib = library('lib', 'K = 2')", "lib.K", "lib.K = 3"),
    "a new attribute of a library": ("lib = library('lib', '')", "getattr(lib, 'K', 2)", "lib.K = 3"),
    "a library's __getattr__": (
        "lib = library('lib', 'T = {\"k\": 2}\\n__getattr__ = T.get')",
        "lib.k",
        "lib.T['k'] = 3",
    ),
    "a module imported inside": (
        "lib = library('lib', 'K = 2')\ndef f():\n    import lib\n    return lib.K",
        "f()",
        "lib.K = 3",
    ),
    "a name imported inside": (
        "lib = library('lib', 'K = 2')\ndef f():\n    from lib import K\n    return K",
        "f()",
        "lib.K = 3",
    ),
    "a module from import_module": (
        "import importlib\nlib = library('lib', 'K = 2')",
        "importlib.import_module('lib').K",
        "lib.K = 3",
    ),
    "a module from sys.modules": ("lib = library('lib', 'K = 2')", "sys.modules['lib'].K", "lib.K = 3"),
    "a module replaced in sys.modules": (
        "library('lib', 'K = 2')\ndef f():\n    import lib\n    return lib.K",
        "f()",
        "library('lib', 'K = 3')",
    ),
    "an import that failed": (
        "def f():\n    try: import lib\n    except ImportError: return 2\n    return 3",
        "f()",
        "library('lib', '')",
    ),
    "a module that was not in sys.modules": ("", "1 + ('lib' in sys.modules)", "library('lib', '')"),
    "a builtin": ("import builtins; later.setattr(builtins, 'K', 2, raising=False)", "K", "builtins.K = 3"),
    "the working directory": ("", "len(os.getcwd())", "later.chdir(torch.__path__[0])"),
    "an attribute of a thread": ("t = threading.Thread(); t.k = 2", "t.k", "t.k = 3"),
    "a constant of the standard library": ("", "math.pi", "later.setattr(math, 'pi', 3)"),
    "os.environ": ("later.setenv('SCALE', '2')", "int(os.environ['SCALE'])", "os.environ['SCALE'] = '3'"),
    "a new variable in os.getenv": ("", "int(os.getenv('SCALE', 2))", "later.setenv('SCALE', '3')"),
    "all of os.environ": ("", "1 + sum(name == 'SCALE' for name in os.environ)", "later.setenv('SCALE', '3')"),
    "sys.argv": ("later.setattr(sys, 'argv', ['a'])", "len(sys.argv)", "sys.argv.append('b')"),
    "a context variable": ("v = contextvars.ContextVar('v', default=2)", "v.get()", "v.set(3)"),
    "a context variable's object": ("v = contextvars.ContextVar('v'); v.set(Box(k=2))", "v.get().k", "v.get().k = 3"),
    "a thread-local": ("t = threading.local(); t.k = 2", "t.k", "t.k = 3"),
    "a thread-local's default": (members("j = 2", bases="threading.local"), "c.j", "c.j = 3"),
}

FUNCTIONS = {
    "a helper replaced": ("def f(): return 2", "f()", "def f(): return 3"),
    "a helper's code": ("def f(): return 2", "f()", "f.__code__ = (lambda: 3).__code__"),
    "a method's code": (FORWARD, "c.get()", "C.get.__code__ = (lambda self: 3).__code__"),
    "a library function's code": (
        "lib = library('lib', 'def f(): return 2')",
        "lib.f()",
        "lib.f.__code__ = (lambda: 3).__code__",
    ),
    "a default": ("def f(k=2): return k", "f()", "f.__defaults__ = (3,)"),
    "a keyword default": ("def f(*, k=2): return k", "f()", "f.__kwdefaults__['k'] = 3"),
    "a default of a function that did not run": (
        "import inspect\ndef f(k=2): pass",
        "inspect.signature(f).parameters['k'].default",
        "f.__defaults__ = (3,)",
    ),
    "a function's name": ("def f(): pass", "len(f.__name__)", "f.__name__ = 'ff'"),
    "an object as a default": ("b = Box(k=2)\ndef f(b=b): return b.k", "f()", "b.k = 3"),
    "a function's attribute": ("def f(): return f.k\nf.k = 2", "f()", "f.k = 3"),
    "a function's first attribute": ("def f(): return getattr(f, 'k', 2)", "f()", "f.k = 3"),
    "a function behind a decorator": ("K = 2\n@torch.no_grad()\ndef f(): return K", "f()", "K = 3"),
    "a partial's keyword": ("f = functools.partial(lambda k: k, k=2)", "f()", "f.keywords['k'] = 3"),
    "a partial's argument": ("b = Box(k=2); f = functools.partial(lambda b: b.k, b)", "f()", "b.k = 3"),
    "a partial of getattr": ("b = Box(k=2); f = functools.partial(getattr, b)", "f('k')", "b.k = 3"),
    "a bound method's object": (members("def get(self): return self.k") + "\nf = c.get", "f()", "c.k = 3"),
    "a bound method of a dict": ("d = {'k': 2}; f = d.get", "f('k')", "d['k'] = 3"),
    "a function in a registry": ("R = {'a': lambda: 2}", "R['a']()", "R['a'] = lambda: 3"),
    "a callback of map": ("K = 2\ndef f(_): return K", "sum(map(f, [0]))", "K = 3"),
    "a generator function": ("b = Box(k=2)\ndef f():\n    yield b.k", "sum(f())", "b.k = 3"),
    "a context manager": (
        "b = Box(k=2)\n@contextlib.contextmanager\ndef k():\n    yield b.k\ndef f():\n    with k() as got: return got",
        "f()",
        "b.k = 3",
    ),
    "singledispatch": ("@functools.singledispatch\ndef f(a): return 2\nf(0)", "f(0)", "f.register(int, lambda a: 3)"),
    "a nested shard_fn's global": ("K = 2\nf = sl.shard_fn(lambda x: x * K)", "f(x)", "K = 3"),
    "a nested shard_fn's cell": ("b = Box(k=2)\nf = (lambda b: sl.shard_fn(lambda x: x * b.k))(b)", "f(x)", "b.k = 3"),
    "a checkpointed function": (
        "from torch.utils.checkpoint import checkpoint\nb = Box(k=2)",
        "checkpoint(lambda x: x * b.k, x, use_reentrant=False)",
        "b.k = 3",
    ),
    "a field from a cached getter": (GETTER.format(None), "settings().k", "settings().k = 3"),
    "a field from a bounded cached getter": (GETTER.format(1), "settings().k", "settings().k = 3"),
    "a cached getter, cleared": (GETTER.format(1), "settings().k", "START = 3; settings.cache_clear(); settings()"),
    "all fields from a cached getter": (GETTER.format(1), "sum(vars(settings()).values())", "settings().j = 3"),
    "a patched function of PyTorch": ("", "torch.sin(x)", "later.setattr(torch, 'sin', torch.cos)"),
    "a patched method of Tensor": ("", "x.sin()", "later.setattr(torch.Tensor, 'sin', torch.Tensor.cos)"),
}

CLASSES = {
    "__getitem__": special("__getitem__", "c['k']"),
    "__call__": special("__call__", "c()"),
    "__len__": special("__len__", "len(c)"),
    "__iter__": special("__iter__", "sum(c)", "iter([self.k])"),
    "__contains__": special("__contains__", "1 + (0 in c)", "self.k > 2"),
    "__bool__": special("__bool__", "2 if c else 3", "self.k > 2"),
    "__float__": special("__float__", "float(c)", "float(self.k)"),
    "__index__, inside an op": special("__index__", "torch.ones(4).narrow(0, 0, c).sum()"),
    "__add__": special("__add__", "c + 1"),
    "__rmul__": special("__rmul__", "1 * c"),
    "__neg__": special("__neg__", "-c"),
    "__eq__": special("__eq__", "c == 1"),
    "__lt__": special("__lt__", "c < 1"),
    "__str__": special("__str__", "int(f'{c}')", "str(self.k)"),
    "__getattr__": special("__getattr__", "c.anything"),
    "__enter__": (
        members("def __enter__(self): return self.k", "def __exit__(self, *_): pass")
        + "\ndef f():\n    with c as k: return k",
        "f()",
        "c.k = 3",
    ),
    "__getattribute__": (
        members("def __getattribute__(self, name): return super().__getattribute__('k' if name == 'j' else name)"),
        "c.j",
        "c.k = 3",
    ),
    "__missing__": (members("def __missing__(self, key): return self.k", bases="dict"), "c[0]", "c.k = 3"),
    "__class_getitem__": (members("j = 2", "def __class_getitem__(cls, _): return cls.j"), "C[0]", "C.j = 3"),
    "a special method replaced": (members("def __len__(self): return 2"), "len(c)", "C.__len__ = lambda self: 3"),
    "a special method added": (members("pass"), "2 if c else 3", "C.__bool__ = lambda self: False"),
    "a global in a constructor": ("K = 2\n" + members("def __init__(self): self.j = K"), "C().j", "K = 3"),
    "a constructor replaced": (
        members("def __init__(self): self.j = 2"),
        "C().j",
        "C.__init__ = lambda self: setattr(self, 'j', 3)",
    ),
    "a global in __new__": ("K = 2\nclass C:\n    def __new__(cls): return K", "C()", "K = 3"),
    "a global in __post_init__": (
        "K = 2\n@dataclasses.dataclass\n" + members("def __post_init__(self): self.j = K"),
        "C().j",
        "K = 3",
    ),
    "a default factory": (
        "K = 2\n@dataclasses.dataclass\n" + members("j: int = dataclasses.field(default_factory=lambda: K)"),
        "C().j",
        "K = 3",
    ),
    "a singleton": (
        members("one = None", "def __new__(cls): return cls.one or object.__new__(cls)") + "\nC.one = c",
        "C().k",
        "c.k = 3",
    ),
    "a metaclass's __call__": (
        "K = 2\nclass M(type):\n    def __call__(cls): return K\nclass C(metaclass=M): pass",
        "C()",
        "K = 3",
    ),
    "a metaclass's attribute": ("class M(type): k = 2\nclass C(metaclass=M): pass", "C.k", "M.k = 3"),
    "a class attribute": (members("j = 2"), "c.j", "C.j = 3"),
    "a class attribute of a new instance": (members("j = 2", "def get(self): return self.j"), "C().get()", "C.j = 3"),
    "a class attribute through type()": (members("j = 2"), "type(c).j", "C.j = 3"),
    "a class attribute through __class__": (members("j = 2"), "c.__class__.j", "C.j = 3"),
    "a base's attribute": ("class B: j = 2\n" + members("pass", bases="B"), "c.j", "B.j = 3"),
    "a subclass that comes to override": ("class B: j = 2\n" + members("pass", bases="B"), "c.j", "C.j = 3"),
    "an instance that comes to override": (members("j = 2"), "c.j", "c.j = 3"),
    "an override deleted": (members("k = 3"), "c.k", "del c.k"),
    "an override in the place of another attribute": (members("j = 2"), "c.j", "del c.k; c.j = 3"),
    "a method patched on the class": (FORWARD, "c.get()", "C.get = lambda self: 3"),
    "a method patched on the instance": (FORWARD, "c.get()", "c.get = lambda: 3"),
    "a method behind super()": (
        "class B:\n    def get(self): return 2\n" + members("def get(self): return super().get()", bases="B"),
        "c.get()",
        "B.get = lambda self: 3",
    ),
    "a static method": ("K = 2\n" + members("get = staticmethod(lambda: K)"), "c.get()", "K = 3"),
    "a class method": (members("j = 2", "get = classmethod(lambda cls: cls.j)"), "c.get()", "C.j = 3"),
    "a property": (members("j = property(lambda self: self.k)"), "c.j", "c.k = 3"),
    "a property replaced": (members("j = property(lambda self: 2)"), "c.j", "C.j = property(lambda self: 3)"),
    "a cached property": (members("j = functools.cached_property(lambda self: self.k)"), "c.j", "c.k = 3; del c.j"),
    "a descriptor": (members("def __get__(self, *_): return self.k") + "\nclass D: j = c\nd = D()", "d.j", "c.k = 3"),
    "an object's class": (FORWARD + "\nclass D:\n    def get(self): return 3", "c.get()", "c.__class__ = D"),
    "a class's bases": ("class A: j = 2\nclass B: j = 3\n" + members("pass", bases="A"), "c.j", "C.__bases__ = (B,)"),
    "an object's whole __dict__": ("b = Box(k=2)", "b.k", "b.__dict__ = {'k': 3}"),
    "a slot": (members("__slots__ = ['k']"), "c.k", "c.k = 3"),
    "an empty slot": (members("__slots__ = ['k', 'j']"), "getattr(c, 'j', 2)", "c.j = 3"),
    "a private attribute": (members("__j = 2", "def get(self): return self.__j"), "c.get()", "c._C__j = 3"),
    "an attrs field": ("@attrs.define\n" + members("k: int = 0"), "c.k", "c.k = 3"),
    "a class's name": ("b = Box()", "len(type(b).__name__)", "Box.__name__ = 'Boxed'"),
    "a new subclass": ("class A: pass", "1 + len(A.__subclasses__())", "class B(A): pass"),
    "a virtual subclass": ("class A(abc.ABC): pass\nb = Box()", "1 + isinstance(b, A)", "A.register(Box)"),
    "an enum member": ("E = enum.Enum('E', {'A': 2, 'B': 3}); b = Box(e=E.A)", "b.e.value", "b.e = E.B"),
}

ATTRIBUTES = {
    "a deep attribute": ("b = NS(a=NS(a=NS(a=NS(k=2))))", "b.a.a.a.k", "b.a.a.a.k = 3"),
    "an attribute of either of two objects": ("a, b = Box(k=2), Box(k=2)", "(a if len(x) else b).k", "a.k = 3"),
    "an attribute of a reassigned argument": (
        "b = Box(k=2)\ndef f(a=None):\n    a = a or b\n    return a.k",
        "f()",
        "b.k = 3",
    ),
    "an attribute behind a new object": ("b = Box(k=2)", "Box(inner=b).inner.k", "b.k = 3"),
    "an attribute read after an import of its name": ("b = Box(k=2)\nf = lambda a: a.k", "f(*[b])", "b.k = 3"),
    "**vars(args)": ("args = argparse.Namespace(k=2)", "(lambda k: k)(**vars(args))", "args.k = 3"),
    "a new entry of vars": ("b = Box(k=2)", "len(vars(b))", "b.j = 3"),
    "vars of an attribute": ("b = Box(a=Box(k=2))", "vars(b.a)['k']", "b.a.k = 3"),
    "vars of a result": ("b = Box(k=2)\ndef f(): return b", "vars(f())['k']", "b.k = 3"),
    "vars in a loop": ("bs = [Box(k=2), Box(k=2)]", "sum(vars(b)['k'] for b in bs)", "bs[0].k = 3"),
    "vars as a callback": ("bs = [Box(k=2)]", "next(map(vars, bs))['k']", "bs[0].k = 3"),
    "vars of a class": (members("j = 2"), "vars(C)['j']", "C.j = 3"),
    "__dict__": ("b = Box(k=2)", "b.__dict__['k']", "b.k = 3"),
    "dir": ("b = Box(k=2)", "len(dir(b))", "b.j = 3"),
    "a formatted name": ("b = Box(k_1=2)", "getattr(b, f'k_{len(x) - 1}')", "b.k_1 = 3"),
    "a concatenated name": ("b = Box(k_a=2); s = 'a'", "getattr(b, 'k_' + s)", "b.k_a = 3"),
    "a name in a variable": ("b = Box(k=2); s = 'k'", "getattr(b, s)", "b.k = 3"),
    "a name in a loop": ("b = Box(k=2)", "sum([getattr(b, s) for s in 'k'])", "b.k = 3"),
    "a name that depends on a branch": ("b = Box(k=2, j=2)", "getattr(b, 'k' if len(x) else 'j')", "b.k = 3"),
    "a computed name on a computed object": ("bs = [Box(k=2)]", "getattr(bs[0], 'K'.lower())", "bs[0].k = 3"),
    "a computed name on a class": (members("j = 2"), "getattr(c, 'J'.lower())", "C.j = 3"),
    "a computed name on a library": ("lib = library('lib', 'k = 2')", "getattr(lib, 'K'.lower())", "lib.k = 3"),
    "hasattr": ("b = Box()", "1 + hasattr(b, 'k')", "b.k = 3"),
    "a caught AttributeError": (
        "b = Box()\ndef f():\n    try: return b.k\n    except AttributeError: return 2",
        "f()",
        "b.k = 3",
    ),
    "attrgetter": ("b = Box(k=2)", "operator.attrgetter('k')(b)", "b.k = 3"),
    "an attrgetter from outside": ("b = Box(a=Box(k=2)); f = operator.attrgetter('a.k')", "f(b)", "b.a.k = 3"),
    "reduce with getattr": ("b = Box(a=Box(k=2))", "functools.reduce(getattr, 'a.k'.split('.'), b)", "b.a.k = 3"),
    "a format string": ("b = Box(k=2)", "int('{0.k}'.format(b))", "b.k = 3"),
    "a dotted path": (
        "b = Box(a=Box(c=Box(k=2)))\ndef f(at, path):\n"
        "    for name in path.split('.'): at = getattr(at, name)\n    return at",
        "f(b, 'a.c.k')",
        "b.a.c.k = 3",
    ),
    "a match statement": ("b = Box(k=2)\ndef f():\n    match b:\n        case Box(k=k): return k", "f()", "b.k = 3"),
    "asdict": ("@dataclasses.dataclass\n" + members("k: int = 0"), "dataclasses.asdict(c)['k']", "c.k = 3"),
    "replace": ("@dataclasses.dataclass\n" + members("k: int = 0"), "dataclasses.replace(c).k", "c.k = 3"),
    "a copy": ("b = Box(k=2)\nf = lambda a: a.k", "f(copy.copy(b))", "b.k = 3"),
    "a deep copy": ("b = Box(a=Box(k=2))\nf = lambda a: a.k", "f(copy.deepcopy(b).a)", "b.a.k = 3"),
    "a weak reference": ("b = Box(k=2); r = weakref.ref(b)", "r().k", "b.k = 3"),
    "a weak proxy": ("b = Box(k=2); r = weakref.proxy(b)", "r.k", "b.k = 3"),
}

CONTAINERS = {
    "an item of a list of 5,000": ("a = [2] * 5000", "a[4321]", "a[4321] = 3"),
    "a list's length": ("a = [2]", "len(a)", "a.append(2)"),
    "an empty list": ("a = []", "1 + len(a)", "a.append(2)"),
    "a list's order": ("a = [2, 3]", "a[0]", "a.reverse()"),
    "a list in a tuple": ("a = ([2],)", "a[0][0]", "a[0][0] = 3"),
    "an object in a long list": ("a = [0] * 5000 + [Box(k=2)]", "a[-1].k", "a[-1].k = 3"),
    "a named tuple's object": ("a = collections.namedtuple('T', 'b')(Box(k=2))", "a.b.k", "a.b.k = 3"),
    "a set": ("a = {1}", "1 + (2 in a)", "a.clear(); a.add(2)"),
    "a deque": ("a = collections.deque([2], 1)", "a[0]", "a.append(3)"),
    "a dict's key": ("d = {'a': 2}", "d.get('b', 3)", "d['b'] = d.pop('a')"),
    "a dict of 5,000": ("d = dict.fromkeys(range(5000), 2)", "d[7]", "d[7] = 3"),
    "an object as a key": ("b = Box(k=2); d = {b: 0}", "[*d][0].k", "b.k = 3"),
    "a view of a dict": ("d = {'a': 2}; v = d.values()", "sum(v)", "d['a'] = 3"),
    "a read-only view of a dict": ("d = {'a': 2}; v = types.MappingProxyType(d)", "v['a']", "d['a'] = 3"),
    "a read-only view of an empty dict": ("d = {}; v = types.MappingProxyType(d)", "v.get('a', 2)", "d['a'] = 3"),
    "an OrderedDict's order": ("d = collections.OrderedDict(a=2, b=3)", "[*d.values()][0]", "d.move_to_end('a')"),
    "a defaultdict": ("d = collections.defaultdict(lambda: 2)", "d['a']", "d['a'] = 3"),
    "a Counter": ("d = collections.Counter('aa')", "d['a']", "d.update('a')"),
    "a ChainMap": ("d = collections.ChainMap({}, {'a': 2})", "d['a']", "d['a'] = 3"),
    "a UserDict": ("d = collections.UserDict(a=2)", "d['a']", "d['a'] = 3"),
    "a dict with attributes": ("class D(dict): __getattr__ = dict.get\nd = D(k=2)", "d.k", "d['k'] = 3"),
    "a dict that is its own __dict__": ("class D(dict): pass\nd = D(k=2); d.__dict__ = d", "d.k", "d.k = 3"),
    "a WeakValueDictionary": ("b = Box(k=2); d = weakref.WeakValueDictionary(a=b)", "d['a'].k", "b.k = 3"),
    "a ConfigParser": (
        "p = configparser.ConfigParser(); p['s'] = {'k': '2'}",
        "p.getint('s', 'k')",
        "p['s']['k'] = '3'",
    ),
    "a Queue's size": ("q = queue.Queue()", "1 + q.qsize()", "q.put(0)"),
    "a SimpleQueue's size": ("q = queue.SimpleQueue()", "1 + q.qsize()", "q.put(0)"),
    "a lock": ("lock = threading.Lock()", "1 + lock.locked()", "lock.acquire()"),
    "an empty dict filled from another": ("d = {}", "d.get('k', 2)", "d.update({'k': 3})"),
    "an array's dtype": ("a = numpy.ones(2, 'i4')", "float(a[0])", "a.dtype = 'f4'"),
    "an Event": ("e = threading.Event()", "1 + e.is_set()", "e.set()"),
    "a dict as JSON": ("d = {'a': [2]}", "len(json.dumps(d))", "d['a'][0] = 30"),
    "a bytearray": ("a = bytearray([2])", "a[0]", "a[0] = 3"),
    "an array.array": ("a = array.array('d', [2])", "a[0]", "a[0] = 3"),
    "a ctypes number": ("a = ctypes.c_double(2)", "a.value", "a.value = 3"),
    "a Fraction": ("a = fractions.Fraction(2)", "float(a)", "a += 1"),
    "an item of an array of 5,000": ("a = numpy.ones(5000)", "float(a[4321])", "a[4321] = 3"),
    "the base of an array": ("a = numpy.ones(4); v = a[::2]", "float(v.sum())", "a[2] = 3"),
    "an array's shape": ("a = numpy.ones(4)", "len(a)", "a.resize((2, 2))"),
    "an array of objects": ("a = numpy.array([Box(k=2)])", "a[0].k", "a[0].k = 3"),
    "an array made a tensor": ("a = numpy.ones(2, 'f')", "torch.tensor(a)", "a[0] = 3"),
}

PYTORCH = {
    "a tensor's values": ("t = torch.ones(2)", "t", "t.add_(1)"),
    "a tensor replaced": ("b = Box(t=torch.ones(2))", "b.t", "b.t = torch.zeros(2)"),
    "the shape of a tensor that no op takes": ("t = torch.ones(2)", "len(t)", "t.resize_(3)"),
    "an attribute of a parameter": ("p = nn.Parameter(torch.ones(2)); p.k = 2", "p * p.k", "p.k = 3"),
    "a first attribute of a parameter": ("p = nn.Parameter(torch.ones(2))", "p * getattr(p, 'k', 2)", "p.k = 3"),
    "a scheduler's rate": (
        "o = torch.optim.SGD([torch.ones(1)], 2.0); s = torch.optim.lr_scheduler.ExponentialLR(o, 0.5)",
        "s.get_last_lr()[0]",
        "o.step(); s.step()",
    ),
    "an optimiser's rate": (
        "o = torch.optim.SGD([torch.ones(1)], 2.0)",
        "o.param_groups[0]['lr']",
        "o.param_groups[0]['lr'] = 3",
    ),
    "a setting of a library's module": (LINEAR, "m(x) + m[1](-x)", "m[1].negative_slope = 0.1"),
    "eval()": (net("return x * (1 + self.training)"), "m(x)", "m.eval()"),
    "an assigned forward": (LINEAR, "m(x)", "m[0].forward = torch.sin"),
    "an assigned forward deleted": (LINEAR + "\nm[0].forward = torch.sin", "m(x)", "del m[0].forward"),
    "a library class's forward": (LINEAR, "m(x)", "later.setattr(nn.Linear, 'forward', lambda self, x: x)"),
    "a library class's __call__": (LINEAR, "m(x)", "later.setattr(nn.Linear, '__call__', lambda self, x: x)"),
    "a function that a library calls": (LINEAR, "m(x)", "later.setattr(nn.functional, 'linear', lambda x, *_: x)"),
    "a forward hook": (LINEAR, "m(x)", "m[0].register_forward_hook(lambda m, x, y: y + 1)"),
    "a forward hook removed": (
        LINEAR + "\nh = m.register_forward_pre_hook(lambda m, x: x[0] + 1)",
        "m(x)",
        "h.remove()",
    ),
    "the state of a hook": (
        LINEAR + "\nb = Box(k=2); m.register_forward_hook(lambda m, x, y, b=b: y * b.k)",
        "m(x)",
        "b.k = 3",
    ),
    "a global module hook": (
        LINEAR,
        "m(x)",
        "at_end(nn.modules.module.register_module_forward_hook(lambda m, x, y: y + 1).remove)",
    ),
    "a parameter replaced": (LINEAR, "m(x)", "m[0].weight = nn.Parameter(torch.ones(2, 2))"),
    "a parameter removed": (LINEAR, "m(x)", "m[2].bias = None"),
    "a parameter frozen": (net("return x * (1 + self.fc.weight.requires_grad)"), "m(x)", "m.requires_grad_(False)"),
    "a parameter added": (
        net("return x * len([*self.parameters()])"),
        "m(x)",
        "m.fc.extra = nn.Parameter(torch.ones(1))",
    ),
    "a buffer added": (net("return x * getattr(self, 'b', 2)"), "m(x)", "m.register_buffer('b', torch.ones(1))"),
    "a submodule replaced": (net("return self.fc(x)"), "m(x)", "m.fc = nn.Tanh()"),
    "a submodule appended": (LINEAR, "m(x)", "m.append(nn.Tanh())"),
    "an adapter added": (net("return x + sum(h(x) for h in self.heads.values())"), "m(x)", "m.heads['a'] = nn.Tanh()"),
    "a submodule by a computed name": (
        net("return x * getattr(self, 'FC'.lower()).in_features"),
        "m(x)",
        "m.fc.in_features = 3",
    ),
    "a setting by a computed name": (net("return x * getattr(self, 'K'.lower())"), "m(x)", "m.k = 3"),
    "a parametrization": (LINEAR, "m(x)", "nn.utils.parametrize.register_parametrization(m[2], 'bias', nn.Sigmoid())"),
    "the seed": ("", "1 + torch.initial_seed()", "torch.manual_seed(5)"),
    "a cuDNN flag": (
        "",
        "1 + torch.backends.cudnn.benchmark",
        # Importing PyTorch's operator suite, as other tests do, freezes these flags.
        "later.setitem(torch.backends.flags_frozen.__globals__, '__allow_nonbracketed_mutation_flag', True); "
        "later.setattr(torch.backends.cudnn, 'benchmark', True)",
    ),
    "a cuBLAS flag": (
        "flags = torch.backends.cuda.matmul",
        "1 + flags.allow_fp16_accumulation",
        "flags.allow_fp16_accumulation = True; at_end(lambda: setattr(flags, 'allow_fp16_accumulation', False))",
    ),
    "a precision flag": (
        "flags = torch.backends.cuda.matmul",
        "1 + (flags.fp32_precision == 'tf32')",
        "flags.fp32_precision = 'tf32'; at_end(lambda: setattr(flags, 'fp32_precision', 'none'))",
    ),
    "an attention flag": (
        "flags = torch.backends.cuda",
        "1 + flags.flash_sdp_enabled()",
        "flags.enable_flash_sdp(False); at_end(lambda: flags.enable_flash_sdp(True))",
    ),
    "the fast path flag": (
        "flags = torch.backends.mha",
        "1 + flags.get_fastpath_enabled()",
        "flags.set_fastpath_enabled(False); at_end(lambda: flags.set_fastpath_enabled(True))",
    ),
    "the default dtype": (
        "",
        "torch.ones(()).element_size()",
        "torch.set_default_dtype(torch.float64); at_end(lambda: torch.set_default_dtype(torch.float32))",
    ),
    "the default device": (
        "",
        "len(torch.get_default_device().type)",
        "torch.set_default_device('meta'); at_end(lambda: torch.set_default_device(None))",
    ),
}

SEEN = VARIABLES | FUNCTIONS | CLASSES | ATTRIBUTES | CONTAINERS | PYTORCH

WARNED = {
    "a very long list": ("a = [2] * 200_000", "a[7]", "a, which has over 100,000 items"),
    "a very large array": ("a = numpy.ones(200_000)", "float(a[7])", "a, which has over 1,048,576 bytes"),
    "the time": ("", "1 + 0 * time.time()", "the time"),
    "the date": ("", "1 + 0 * datetime.datetime.now().year", "the time"),
    "a file": ("p = pathlib.Path(torch.__file__)", "len(p.read_text())", "a file"),
    "an open file": ("f = io.StringIO('2')", "int(f.getvalue())", "the file f"),
    "a bound __next__": ("import itertools; f = itertools.repeat(2).__next__", "f()", "f, which advances an iterator"),
    "a database": (
        "import sqlite3; db = sqlite3.connect(':memory:'); at_end(db.close)",
        "db.execute('select 2').fetchone()[0]",
        "db, a Connection whose state is not in Python",
    ),
    "an extension's object": (
        "import tokenizers; t = tokenizers.Tokenizer(tokenizers.models.BPE())",
        "1 + t.get_vocab_size()",
        "t, a Tokenizer whose state is not in Python",
    ),
}
"""The last entry of each is what the warning says."""

REFUSED = {
    "an iterator": ("it = iter([2, 3])", "next(it)", r"next\(it\)"),
    "a loop over an iterator": ("it = iter([2, 3])", "sum(it)", r"next\(it\)"),
    "a generator": ("it = (k for k in [2, 3, 4])", "it.send(None)", r"next\(it\)"),
    "a library's random generator": (
        "lib = library('lib', 'import random\\nR = random.Random()\\ndef f(): return R.random()')",
        "lib.f()",
        "draws from R",
    ),
}
"""The last entry of each matches the error."""

UNREAD = {
    "another global": ("K, step = 2, 0", "K", "step += 1"),
    "another attribute": ("b = Box(k=2, step=0)", "b.k", "b.step += 1"),
    "a new attribute": ("b = Box(k=2)", "b.k", "b.step = 1"),
    "an attribute beside one that getattr reads": ("b = Box(k=2, step=0); s = 'k'", "getattr(b, s)", "b.step += 1"),
    "the same attribute of another object": ("a, b = Box(k=2), Box(k=2, j=1)", "a.k * b.j", "b.k += 1"),
    "an equal number": ("b = Box(k=2.5)", "b.k", "b.k = float('2.5')"),
    "a helper that did not run": ("K = 2\ndef f(): return K", "2 if len(x) else f()", "K = 3"),
    "another variable of the environment": ("", "int(os.getenv('SCALE', 2))", "later.setenv('OTHER', '3')"),
    "another entry of a cache": ("f = functools.lru_cache(lambda k: k)", "f(2)", "f(3)"),
    "a module's log": (
        net("return self.fc(x)") + "\nm.losses, m.step = [], 0",
        "m(x)",
        "m.losses.append(1); m.step = 1",
    ),
    "a logger": (
        "import logging; log = logging.getLogger('a')",
        "log.debug('') or 2",
        "logging.getLogger('b').info('')",
    ),
    "another virtual subclass": ("class A(abc.ABC): pass\nb = Box()", "1 + isinstance(b, A)", "A.register(int)"),
    "an equal number, after is_compiling()": (
        "b = [2.5]",
        "b[0] + torch.compiler.is_compiling()",
        "b[0] = float('2.5')",
    ),
    "a new module": ("", "len(sys.modules['math'].__name__)", "library('lib', '')"),
    "a hook that comes and goes": (
        LINEAR + "\ndef f(x):\n    with m.register_forward_hook(lambda *_: None): return m(x)",
        "f(x)",
        "f(torch.ones(2))",
    ),
    "a regular expression": ("", "len(re.sub('a', '', 'ab'))", "re.purge()"),
}
"""Changes that must cause no new trace."""
