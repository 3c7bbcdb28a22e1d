/* Starting the engine in the program's Python, or in one of our own. */
#include "shim.h"

#include <dlfcn.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>

#define PYTHON_API(X)                                                                              \
    X(int, Py_IsInitialized, void)                                                                 \
    X(void, Py_InitializeEx, int)                                                                  \
    X(void *, Py_BuildValue, const char *, ...)                                                    \
    X(void, Py_DecRef, void *)                                                                     \
    X(int, PyGILState_Check, void)                                                                 \
    X(int, PyGILState_Ensure, void)                                                                \
    X(void, PyGILState_Release, int)                                                               \
    X(void *, PyGILState_GetThisThreadState, void)                                                 \
    X(void *, PyEval_GetBuiltins, void)                                                            \
    X(void *, PyEval_SaveThread, void)                                                             \
    X(void, PyEval_RestoreThread, void *)                                                          \
    X(void *, PyImport_ImportModule, const char *)                                                 \
    X(void *, PyRun_StringFlags, const char *, int, void *, void *, void *)                        \
    X(void, PyErr_Clear, void)                                                                     \
    X(int, PyErr_ExceptionMatches, void *)                                                         \
    X(void, PyErr_Fetch, void **, void **, void **)                                                \
    X(void, PyErr_SetInterrupt, void)                                                              \
    X(void *, PyObject_Str, void *)                                                                \
    X(const char *, PyUnicode_AsUTF8, void *)

#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
PYTHON_API(DECLARE)
static atomic_bool has_api;

enum { Py_file_input = 257 };
static const char RUN_BOOTSTRAP[] =
    "import sys\n"
    "if sys.version_info < (3, 10):\n"
    "    raise ImportError(sys.executable + ' is older than Python 3.10')\n"
    "with open(path, 'rb') as file:\n"
    "    exec(compile(file.read(), path, 'exec'))\n"
    "start(settings, embedded)\n";

static const char *bootstrap, *settings, *libpython, *executable, *home;

AT_LOAD read_settings(void)
{
    bootstrap = setting("CALDGEMM_RUN_BOOTSTRAP");
    settings = setting("CALDGEMM_RUN_SETTINGS");
    libpython = setting("CALDGEMM_RUN_LIBPYTHON");
    executable = setting("CALDGEMM_RUN_PYTHON");
    home = setting("CALDGEMM_RUN_PYTHON_HOME");
}

static bool find_api(void)
{
    bool complete = true;
#define FIND(result, name, ...) complete = complete && (name = dlsym(RTLD_DEFAULT, #name));
    PYTHON_API(FIND)
    dlerror();
    return has_api = complete;
}

ProgramsPython programs_python(void)
{
    if (has_api || find_api())
        return Py_IsInitialized() ? RUNNING_PYTHON : IDLE_PYTHON;
    return Py_IsInitialized ? IDLE_PYTHON : NO_PYTHON;
}

bool is_python_thread(void)
{
    return has_api && Py_IsInitialized() && PyGILState_GetThisThreadState();
}

/* Up to Python 3.12, `threading` takes whichever thread first imports it for the main one. */
void import_threading(void)
{
    int gil_state = PyGILState_Ensure();
    void *module = PyImport_ImportModule("threading");
    if (!module && PyErr_ExceptionMatches(*(void **)dlsym(RTLD_DEFAULT, "PyExc_KeyboardInterrupt")))
        PyErr_SetInterrupt();
    if (!module)
        PyErr_Clear();
    Py_DecRef(module);
    PyGILState_Release(gil_state);
}

/* NumPy calls BLAS without the GIL, but SciPy holds it, and the engine needs it. */
Gil release_gil(void)
{
    if (!is_python_thread() || !PyGILState_Check())
        return (Gil){NULL, 0};
    int gil_state = PyGILState_Ensure(); /* with subinterpreters, the check always says yes */
    return (Gil){PyEval_SaveThread(), gil_state};
}

void restore_gil(Gil gil)
{
    if (gil.thread_state) {
        PyEval_RestoreThread(gil.thread_state);
        PyGILState_Release(gil.gil_state);
    }
}

static void run_bootstrap(bool embedded)
{
    void *names = Py_BuildValue("{sysysisssO}", "path", bootstrap, "settings", settings,
                                "embedded", embedded, "__name__", "caldgemm.dropin.bootstrap",
                                "__builtins__", PyEval_GetBuiltins());
    if (names && PyRun_StringFlags(RUN_BOOTSTRAP, Py_file_input, names, names, NULL))
        return;
    void *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    fail_to_start("the engine cannot start in this Python", PyUnicode_AsUTF8(PyObject_Str(error)));
    PyErr_Clear();
}

void *start_in_programs_python(void *unused)
{
    int gil_state = PyGILState_Ensure();
    run_bootstrap(false);
    PyGILState_Release(gil_state);
    return unused;
}

/* Point Python at the installation that ran `caldgemm run`, whatever the environment says now.
 * PyConfig, which replaces these calls, has a layout that only Python's headers know. */
static bool configure_python(void)
{
    wchar_t *(*decode)(const char *, size_t *) = dlsym(RTLD_DEFAULT, "Py_DecodeLocale");
    void (*set_program)(const wchar_t *) = dlsym(RTLD_DEFAULT, "Py_SetProgramName");
    void (*set_home)(const wchar_t *) = dlsym(RTLD_DEFAULT, "Py_SetPythonHome");
    int *ignore_environment = dlsym(RTLD_DEFAULT, "Py_IgnoreEnvironmentFlag");
    if (!decode || !set_program || !set_home)
        return false;
    if (ignore_environment)
        *ignore_environment = 1;
    set_program(decode(executable, NULL));
    set_home(decode(home, NULL));
    return true;
}

void *start_in_own_python(void *unused)
{
    /* Global, because extension modules expect Python's symbols without linking to it. */
    if (!dlopen(libpython, RTLD_NOW | RTLD_GLOBAL)) {
        fail_to_start("a compiled program needs Python's shared library, libpython", dlerror());
        return unused;
    }
    if (!find_api() || !configure_python()) {
        fail_to_start("this libpython cannot be embedded", libpython);
        return unused;
    }
    char *programs_locale = strdup(setlocale(LC_CTYPE, NULL));
    Py_InitializeEx(0);
    setlocale(LC_CTYPE, programs_locale);
    free(programs_locale);
    run_bootstrap(true);
    PyEval_SaveThread();
    return unused;
}
