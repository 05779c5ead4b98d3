#include "comm/mpi_loader.h"

#include "base/environment.h"
#include "base/fail.h"
#include "base/library.h"

namespace shoal::detail {

Transport* chosen_transport(int rank, int size) {
  const std::string name = environment("SHOAL_TRANSPORT");
  if (name.empty() || name == "gloo") return nullptr;
  if (name != "mpi") fail("SHOAL_TRANSPORT is \"{}\". Set it to gloo or mpi, or unset it.", name);
  // Open MPI learns of its ranks through PMIx, and MPICH through PMI.
  const bool is_open_mpi = !environment("OMPI_COMM_WORLD_RANK").empty() || !environment("PMIX_RANK").empty();
  if (!is_open_mpi && environment("PMI_RANK").empty())
    fail(
        "SHOAL_TRANSPORT is mpi, but no MPI has started this process. Use mpirun, or srun with --mpi=pmix or "
        "pmi2.");
  const std::filesystem::path path =
      library_of(&chosen_transport)
          .replace_filename(is_open_mpi ? "libshoal_openmpi.so" : "libshoal_mpich.so");
  // An MPI's own plug-ins look its symbols up globally.
  void* const plugin = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* const entry = plugin == nullptr ? nullptr : dlsym(plugin, "shoal_start_mpi");
  if (entry == nullptr) {
    fail("SHOAL_TRANSPORT is mpi, but its plug-in does not load ({}). Build Shoal where {} is installed.",
         dlerror(), is_open_mpi ? "Open MPI" : "MPICH");
  }
  return reinterpret_cast<decltype(&shoal_start_mpi)>(entry)(rank, size);
}

}  // namespace shoal::detail
