// Machine code cannot run here, so note the PTX behind each cubin that NVRTC or nvJitLink hands out.
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "sim.h"

using namespace sim;

namespace {

int (*get_cubin)(void *program, char *out), (*get_ptx)(void *program, char *out), (*get_ptx_size)(void *program, size_t *out);
int (*add_data)(void *linker, int type, const void *data, size_t size, const char *name);
int (*get_linked_cubin)(void *linker, void *out), (*destroy)(void **linker);

std::mutex turn;
auto &linked_ptx = *new std::map<void *, std::string>;

int watch_get_cubin(void *program, char *out) {
    int status = get_cubin(program, out);
    if (size_t size; !status && !get_ptx_size(program, &size) && size > 1) {
        std::string ptx(size, 0);
        if (!get_ptx(program, ptx.data()) && is_cubin(out)) remember_ptx(out, ptx.c_str());
    }
    return status;
}

int watch_add_data(void *linker, int type, const void *data, size_t size, const char *name) {
    enum { CUBIN = 1, PTX = 2 };
    int status = add_data(linker, type, data, size, name);
    if (status || (type != CUBIN && type != PTX)) return status;
    auto text = static_cast<const char *>(data);
    std::string ptx = type == CUBIN ? ptx_behind(data) : std::string(text, strnlen(text, size));
    if (!ptx.empty() && ptx.back() != PTX_SEPARATOR) ptx += PTX_SEPARATOR;
    Lock lock(turn);
    return linked_ptx[linker] += ptx, status;
}

int watch_get_linked_cubin(void *linker, void *out) {
    int status = get_linked_cubin(linker, out);
    if (Lock lock(turn); !status) remember_ptx(out, linked_ptx[linker]);
    return status;
}

int watch_destroy(void **linker) {
    if (Lock lock(turn); linker) linked_ptx.erase(*linker);
    return destroy(linker);
}

// Makes dlsym() give `ours` for the library's function `name`, by changing its symbol table in memory.
template <class Function>
bool interpose(void *library, const char *name, Function *&original, Function *ours) {
    void *found = dlsym(library, name);
    if (!found || original) return true;
    Dl_info where;
    ElfW(Sym) *symbol;
    if (!dladdr1(found, &where, reinterpret_cast<void **>(&symbol), RTLD_DL_SYMENT) || !symbol) return false;
    // The table may share its page with code.
    size_t offset = uintptr_t(symbol) % sysconf(_SC_PAGESIZE);
    char *page = reinterpret_cast<char *>(symbol) - offset;
    if (mprotect(page, offset + sizeof *symbol, PROT_READ | PROT_WRITE | PROT_EXEC)) return false;
    original = reinterpret_cast<Function *>(found);
    symbol->st_value += uintptr_t(ours) - uintptr_t(found);
    return !mprotect(page, offset + sizeof *symbol, PROT_READ | PROT_EXEC) && dlsym(library, name) == ours;
}

}  // namespace

// Call it on either library before anybody looks up its functions.
EXPORT int cudasim_watch_compiler(void *library) {
    Lock lock(turn);
    if (!get_ptx) {
        get_ptx = reinterpret_cast<decltype(get_ptx)>(dlsym(library, "nvrtcGetPTX"));
        get_ptx_size = reinterpret_cast<decltype(get_ptx_size)>(dlsym(library, "nvrtcGetPTXSize"));
    }
    return interpose(library, "nvrtcGetCUBIN", get_cubin, watch_get_cubin) && interpose(library, "nvJitLinkAddData", add_data, watch_add_data) &&
           interpose(library, "nvJitLinkGetLinkedCubin", get_linked_cubin, watch_get_linked_cubin) &&
           interpose(library, "nvJitLinkDestroy", destroy, watch_destroy);
}
