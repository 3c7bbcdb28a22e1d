/* Finding the function that the program would have called without us.
 *
 * Python loads extensions privately, so RTLD_NEXT misses their BLAS, and two of them may each bring
 * another BLAS with the same names. A symbol is therefore bound once for each calling library.
 */
#include "shim.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct Binding {
    uintptr_t low, high; /* the calling code */
    Function function;
    bool is_the_routine;
    struct Binding *next;
} Binding;

/* A search finds the library that holds an address, or else the one at a position. */
typedef struct {
    uintptr_t address;
    int position;
    uintptr_t low, high;
    char path[PATH_MAX];
} Search;

/* Copy only the path of a match: dlopen would deadlock under the lock that is held here. */
static int match_library(struct dl_phdr_info *library, size_t size, void *data)
{
    (void)size;
    Search *search = data;
    bool found = !search->address && search->position-- == 0;
    for (int i = 0; search->address && !found && i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        uintptr_t low = library->dlpi_addr + segment->p_vaddr, high = low + segment->p_memsz;
        found = segment->p_type == PT_LOAD && low <= search->address && search->address < high;
        if (found)
            search->low = low, search->high = high;
    }
    if (found)
        snprintf(search->path, sizeof search->path, "%s", library->dlpi_name);
    return found;
}

/* Look up the name in a library, and keep that loaded so that the binding cannot dangle. */
static void *defined_for(const char *path, const char *name)
{
    void *library = *path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *function = library ? dlsym(library, name) : NULL;
    Dl_info theirs, ours;
    if (function && dladdr(function, &theirs) && dladdr((void *)match_library, &ours) &&
        theirs.dli_fbase != ours.dli_fbase)
        return function;
    if (library)
        dlclose(library);
    return NULL;
}

static Binding bind_symbol(const char *name, const char *alias_of, uintptr_t caller)
{
    Search search = {.address = caller, .low = caller, .high = caller + 1};
    dl_iterate_phdr(match_library, &search);
    Binding binding = {search.low, search.high, NULL, true, NULL};

    void *function = dlsym(RTLD_NEXT, name);
    Dl_info owner;
    if (function && dladdr(function, &owner))
        defined_for(owner.dli_fname, name); /* to keep it loaded */
    if (!function)
        function = defined_for(search.path, name);
    /* Calls through a pointer come from code that does not link to any BLAS. */
    for (int position = 0; !function; position++) {
        search = (Search){.position = position};
        if (!dl_iterate_phdr(match_library, &search)) {
            if (alias_of) /* the program found our name with dlsym */
                return bind_symbol(alias_of, NULL, caller);
            dprintf(STDERR_FILENO, "caldgemm: no BLAS of the program defines %s\n", name);
            _exit(127); /* as the dynamic linker would */
        }
        function = defined_for(search.path, name);
    }
    if (alias_of)
        binding.is_the_routine =
            dladdr(function, &owner) && defined_for(owner.dli_fname, alias_of) == function;
    dlerror(); /* our failed look-ups are not the program's */
    binding.function = (Function)function;
    return binding;
}

static Binding binding_of(Symbol *symbol, const void *caller)
{
    uintptr_t address = (uintptr_t)caller;
    for (Binding *known = symbol->bindings; known; known = known->next)
        if (known->low <= address && address < known->high)
            return *known;

    Binding binding = bind_symbol(symbol->name, symbol->alias_of, address);
    Binding *kept = malloc(sizeof *kept);
    if (kept) {
        *kept = binding;
        while (!atomic_compare_exchange_weak(&symbol->bindings, &kept->next, kept))
            continue;
    }
    return binding;
}

Function own_blas(Symbol *symbol, const void *caller)
{
    return binding_of(symbol, caller).function;
}

bool is_the_routine(Symbol *symbol, const void *caller)
{
    return binding_of(symbol, caller).is_the_routine;
}
