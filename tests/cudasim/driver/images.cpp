// From PTX or a cubin to code that runs here. ptx/translate.py makes a shared object of the PTX, and
// the real assembler says what a GPU would refuse and how many registers it takes. Both are cached.
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "sim.h"

namespace fs = std::filesystem;

namespace sim {
namespace {

// Copied when the driver is loaded: tests change the environment while other threads load modules.
auto &environment = *[] {
    auto copied = new std::vector<std::string>;
    for (char **entry = environ; *entry; ++entry)
        if (!std::string_view(*entry).starts_with("LD_PRELOAD=")) copied->push_back(*entry);  // keep sanitizers out of the compiler
    return copied;
}();

std::string variable(const std::string &name) {
    for (auto &entry : environment)
        if (entry.starts_with(name + "=")) return entry.substr(name.size() + 1);
    return "";
}

std::vector<char *> pointers(std::vector<std::string> &words) {
    std::vector<char *> list;
    for (auto &word : words) list.push_back(word.data());
    return list.push_back(nullptr), list;
}

// A folder in the cache, from which a finished file is renamed so that nobody sees half of one.
struct Scratch {
    Scratch() {
        std::string name = fs::path(variable("CUDASIM_KERNELS")) / "work-XXXXXX";
        folder = mkdtemp(name.data()) ?: name;
    }
    ~Scratch() {
        if (std::error_code ignored; !kept) fs::remove_all(folder, ignored);
    }
    fs::path write(const std::string &name, std::string_view content) const { return std::ofstream(folder / name) << content, folder / name; }
    fs::path folder;
    bool kept = false;
};

fs::path cached(const char *folder, std::string_view content, const char *suffix) {
    return fs::path(variable(folder)) / (std::to_string(std::hash<std::string_view>{}(content)) + "-" + std::to_string(content.size()) + suffix);
}

// Runs a program that writes `made`, and moves that to `target`. What it says on stderr goes to `log`.
bool make(const Scratch &scratch, std::vector<std::string> words, const fs::path &made, const fs::path &target, std::string &log) {
    fs::path said = scratch.folder / "log";
    posix_spawnattr_t own_group;  // out of the reach of Ctrl-C
    posix_spawnattr_init(&own_group);
    posix_spawnattr_setflags(&own_group, POSIX_SPAWN_SETPGROUP);
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDERR_FILENO, said.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
    pid_t child;
    int status = posix_spawn(&child, words[0].c_str(), &files, &own_group, pointers(words).data(), pointers(environment).data());
    posix_spawn_file_actions_destroy(&files);
    if (status) return log = "cannot run " + words[0] + ": " + strerror(status), false;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {}
    std::error_code failed;
    if (!status) fs::rename(made, target, failed);
    if (status || failed) log = read_file(said);
    return !status && !failed;
}

std::vector<std::string> texts_of(const std::string &ptx) {
    std::vector<std::string> texts;
    std::stringstream all(ptx);
    for (std::string text; getline(all, text, PTX_SEPARATOR);) texts.push_back(text);
    return texts;
}

const Elf64_Ehdr &header_of(const void *cubin) { return *static_cast<const Elf64_Ehdr *>(cubin); }

// Callers give the driver no size. The last byte is left out, as CuPy drops it for a terminator.
std::string_view bytes_of(const void *cubin) {
    auto &elf = header_of(cubin);
    return {static_cast<const char *>(cubin), std::max(elf.e_shoff + elf.e_shnum * elf.e_shentsize, elf.e_phoff + elf.e_phnum * elf.e_phentsize) - 1};
}

int architecture_of(const void *cubin) {
    auto &elf = header_of(cubin);
    return (elf.e_ident[EI_ABIVERSION] >= 8 ? elf.e_flags >> 8 : elf.e_flags) & 255;
}

// The section .nv.info holds records of a format, an attribute and a size, as nvdisasm shows.
void read_resources(const char *cubin, Image &image) {
    enum { SIZED = 4, FRAME_SIZE = 0x11, MIN_STACK_SIZE = 0x12, REGCOUNT = 0x2f };
    struct Record { uint8_t format, attribute; uint16_t size; uint32_t symbol; int32_t value; };
    auto &elf = header_of(cubin);
    auto sections = reinterpret_cast<const Elf64_Shdr *>(cubin + elf.e_shoff);
    for (auto *info = sections; info < sections + elf.e_shnum; ++info) {
        if (strcmp(cubin + sections[elf.e_shstrndx].sh_offset + info->sh_name, ".nv.info")) continue;
        auto &table = sections[info->sh_link];
        auto symbols = reinterpret_cast<const Elf64_Sym *>(cubin + table.sh_offset);
        for (size_t at = 0; at < info->sh_size;) {
            auto &record = *reinterpret_cast<const Record *>(cubin + info->sh_offset + at);
            at += 4 + (record.format == SIZED ? record.size : 0);
            if (record.attribute != FRAME_SIZE && record.attribute != MIN_STACK_SIZE && record.attribute != REGCOUNT) continue;
            auto &resources = image.resources[cubin + sections[table.sh_link].sh_offset + symbols[record.symbol].st_name];
            int &known = record.attribute == REGCOUNT ? resources.registers : resources.stack_bytes;
            known = std::max(known, record.value);  // recursion makes the stack -1
        }
    }
}

int number_after(const std::string &ptx, const std::string &directive) {  // "9.0" gives 90
    int whole = 0, tenths = -1;
    if (size_t at = ptx.find(directive); at != std::string::npos) sscanf(&ptx[at + directive.size()], "%d.%d", &whole, &tenths);
    return tenths < 0 ? whole : whole * 10 + tenths;
}

CUresult assemble(Image &image, std::string &log) {
    const std::string &ptx = image.ptx;
    if (!number_after(ptx, ".version")) return explain(CUDA_ERROR_NO_BINARY_FOR_GPU, "only PTX and cubins can be loaded, not a fatbin");
    if (variable("CUDA_DISABLE_PTX_JIT") == "1") return CUDA_ERROR_JIT_COMPILATION_DISABLED;
    if (number_after(ptx, ".version") > 90) return log = "this PTX comes from a compiler newer than CUDA 13.0", CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    bool linked = ptx.back() == PTX_SEPARATOR;
    for (auto &text : texts_of(ptx)) {
        fs::path cubin = cached("CUDASIM_KERNELS", text, linked ? ".o" : ".cubin");
        if (!fs::exists(cubin)) {
            Scratch scratch;
            std::vector<std::string> words{variable("CUDASIM_PTXAS"), "-arch=sm_90", scratch.write("in.ptx", text), "-o", scratch.folder / "out"};
            if (text.find(".target sm_90a") != std::string::npos) words[1] += "a";
            if (linked) words.push_back("-c");
            if (!make(scratch, words, scratch.folder / "out", cubin, log)) return CUDA_ERROR_INVALID_PTX;
        }
        read_resources(read_file(cubin).data(), image);
    }
    return CUDA_SUCCESS;
}

}  // namespace

std::string read_file(const std::string &path) {
    std::stringstream content;
    return content << std::ifstream(path).rdbuf(), content.str();
}

bool is_cubin(const void *code) { return !strncmp(static_cast<const char *>(code), ELFMAG, SELFMAG); }

void remember_ptx(const void *cubin, const std::string &ptx) {
    std::error_code ignored;  // the load will say that the PTX is unknown
    fs::rename(Scratch().write("in.ptx", ptx), cached("CUDASIM_CUBINS", bytes_of(cubin), ".ptx"), ignored);
}

std::string ptx_behind(const void *cubin) { return read_file(cached("CUDASIM_CUBINS", bytes_of(cubin), ".ptx")); }

CUresult read_image(const void *code, Image &image, std::string &log) {
    if (!code) return CUDA_ERROR_INVALID_VALUE;
    auto text = static_cast<const char *>(code);
    if (!is_cubin(code)) return image.ptx = text, assemble(image, log);
    if (architecture_of(code) != 90) return log = "this cubin is not for sm_90", CUDA_ERROR_NO_BINARY_FOR_GPU;
    if ((image.ptx = ptx_behind(code)).empty())
        return explain(CUDA_ERROR_NO_BINARY_FOR_GPU, "a cubin loads only if NVRTC or nvJitLink made it from PTX under the simulator, with this $CUDASIM_CACHE");
    return read_resources(text, image), CUDA_SUCCESS;
}

CUresult instantiate(const Image &image, const sim_module_table *&table) {
    Scratch scratch;
    fs::path library = cached("CUDASIM_KERNELS", image.ptx, ".so"), own = scratch.folder / "module.so";
    if (!fs::exists(library)) {
        std::vector<std::string> words{variable("CUDASIM_PYTHON"), "-ES", "-Xpycache_prefix=" + variable("CUDASIM_KERNELS"), variable("CUDASIM_TRANSLATE"), own};
        for (auto &text : texts_of(image.ptx)) words.push_back(scratch.write(std::to_string(words.size()) + ".ptx", text));
        if (std::string log; !make(scratch, words, own, library, log)) {
            fprintf(stderr, "%scudasim: could not translate the PTX in %s\n", log.c_str(), scratch.folder.c_str());
            return scratch.kept = true, CUDA_ERROR_INVALID_PTX;
        }
    }
    std::error_code failed;               // dlopen reports it
    fs::copy_file(library, own, failed);  // a private copy: every load has its own globals
    void *handle = dlopen(own.c_str(), RTLD_NOW | RTLD_LOCAL);
    table = handle ? static_cast<const sim_module_table *>(dlsym(handle, "sim_module")) : nullptr;
    return table ? CUDA_SUCCESS : explain(CUDA_ERROR_INVALID_IMAGE, dlerror());
}

}  // namespace sim
