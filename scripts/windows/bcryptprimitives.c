// Extensions written in Rust, such as pydantic's, need this function of Windows 10. Wine 8 lacks it.
#include <windows.h>

#include <bcrypt.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE * out, SIZE_T size) {
    return BCryptGenRandom(NULL, out, size, BCRYPT_USE_SYSTEM_PREFERRED_RNG) == 0;
}
